"""The checks of `evomesh doctor`."""
