"""These decoders turn a file's bytes into pixels."""
