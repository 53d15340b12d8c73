"""The only code that imports a framework, behind the protocols in `base.py` and `adapter.py`."""
