"""Each costly step of the notebooks, as a spec for the store."""
