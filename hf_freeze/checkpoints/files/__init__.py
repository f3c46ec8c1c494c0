"""Reading and writing the files of a save.

Verification, streamed and slim saves, and export share one reader (`TensorFile`), one writer (`ShardWriter`) and one
map from names to keys (`KeyMap`). A `Piece` is one tensor to write.
"""
