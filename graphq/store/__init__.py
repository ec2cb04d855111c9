"""Models as .graphq files, state dicts and pickles."""
