"""The event payloads. The JSON Schemas in `contracts/` are generated from them."""
