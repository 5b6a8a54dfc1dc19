"""OpenAI's HTTP interface over a `Model`. Every module but `settings` needs the `server` extra."""
