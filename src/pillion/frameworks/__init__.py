"""The only code that imports a framework, behind the protocol in `base.py`."""
