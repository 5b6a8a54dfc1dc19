"""Finding, downloading, reading, converting and quantizing weights and adapters."""
