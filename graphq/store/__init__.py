"""Models as .graphq files, state dicts and pickles."""

from graphq.store.files import load, save
