"""Files on a disk or in an object store. Nothing here imports torch."""
