"""int8 and tuned mixes of precisions, beside float32 and the peers' own quantisers."""
