"""The checks of `evomesh doctor`. Each blocks, tries the real thing with our own settings, and leaves nothing."""
