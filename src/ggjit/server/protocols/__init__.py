"""A codec for each chat protocol. Each turns its body into a `ChatRequest`, and the reply into its own shapes."""
