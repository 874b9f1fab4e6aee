"""The decoders, which turn a file's bytes into pixels."""
