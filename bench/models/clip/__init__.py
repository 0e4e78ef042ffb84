"""Zero-shot classifiers from contrastive image-text models."""
