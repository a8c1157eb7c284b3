"""libpaceline through ctypes, which releases the GIL in every call."""
