"""Defaults that both the library and `satclf --help` state."""

PRECISION = 0.95
RESNET18 = "timm/resnet18.tv_in1k"
SEARCH_STRIDE, SEARCH_THRESHOLD = 8, 0.9
STUDY_BUDGETS = (20, 100, 500)
STUDY_METHODS = ("majority", "colour", "imagenet", "probe")
METHOD_NAMES = "majority, colour, words, imagenet, imagenet-native, cnn, finetune, probe, fit, fit-unlabelled"
