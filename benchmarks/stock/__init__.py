"""The peer: stock TorchRec, with the weights and the batches that Shardline gets."""
