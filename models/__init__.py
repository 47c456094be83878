"""The trained models that come with satclf. This directory is installed as `satclf.shipped`."""
