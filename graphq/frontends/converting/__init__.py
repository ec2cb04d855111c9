"""What the frontends' converters share."""
