"""The network, its tokenizer and its replies.

Importing this package lets `AutoModelForCausalLM` and `AutoTokenizer` load a model folder.
"""

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pangu_dialogue.model.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.tokenizer import PanguDialogueTokenizer

__all__: list[str] = []

AutoConfig.register(PanguAlphaConfig.model_type, PanguAlphaConfig)
AutoModelForCausalLM.register(PanguAlphaConfig, PanguAlphaForCausalLM)
AutoTokenizer.register(PanguAlphaConfig, PanguDialogueTokenizer)
