"""`memory` and `shard_weights`: a block's weights need be on the device only while it runs."""
