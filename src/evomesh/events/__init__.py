"""The events: their models, their form on the wire, and the contracts generated from them."""
