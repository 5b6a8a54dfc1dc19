"""Speed, profiles and perplexity."""
