"""The network, its tokenizer and its replies.

Importing this package lets `AutoModelForCausalLM` and `AutoTokenizer` load a model folder.
"""

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pangu_dialogue.model.pangu.network import PanguAlphaConfig, PanguAlphaForCausalLM
from pangu_dialogue.model.tokenization.alpha_tokenizer import PanguAlphaTokenizer
from pangu_dialogue.model.tokenization.tokenizer import PanguDialogueTokenizer

__all__: list[str] = []

AutoConfig.register(PanguAlphaConfig.model_type, PanguAlphaConfig)
AutoModelForCausalLM.register(PanguAlphaConfig, PanguAlphaForCausalLM)
# A folder names its own tokenizer class, and the library finds only classes that were registered.
AutoTokenizer.register(PanguAlphaConfig, PanguAlphaTokenizer)
AutoTokenizer.register(PanguAlphaConfig, PanguDialogueTokenizer, exist_ok=True)
