"""Both papers' measurements on anyone's classifier."""
