"""The drill and the replay run the user's script in a scratch folder. `sandbox` is their side, `probe` the script's."""
