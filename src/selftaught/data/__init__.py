"""Find, decode and store images; read labels; deal out batches.

Decoding runs in worker processes, which start quickly because only `batches` imports torch.
"""
