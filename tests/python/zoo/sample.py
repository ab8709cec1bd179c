"""A quick, varied part of the census, which the tests run."""

MODELS = [
    "torch.nn:Transformer",
    "torch.nn:LSTM",
    "torch.nn:utils.spectral_norm",
    "torch.nn:utils.parametrizations.weight_norm",
    "peft:lora",
    "peft:vera",
    "torchvision:mobilenet_v3_small",
    "timm:test_nfnet",
    "timm:eva02_tiny_patch14_224",
    "diffusers:ControlNetModel",
    "transformers:modernbert",
    "transformers:longformer",
    "transformers:mamba",
    "transformers:mixtral",
    "transformers:swin",
    "transformers:t5",
    "transformers:vit_mae",
]
