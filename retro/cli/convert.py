"""`retro convert`."""

from argparse import Namespace
from pathlib import Path

from retro.cli.arguments import flag_of, given
from retro.cli.database import describe
from retro.cli.output import show
from retro.convert.database import convert_data
from retro.convert.token_files import names_token_file
from retro.convert.vocabulary import Vocabulary
from retro.errors import require
from retro.process import importing
from retro.storage import is_hub_name
from retro.tokenizer import load_tokenizer

_DATA_OPTIONS = ("train_data", "neighbors", "chunk_size", "validation_fraction")
_ID_OPTIONS = ("vocab_size", "eos_id", "pad_id")


def run(arguments: Namespace) -> None:
    """Convert token files into a database, or another project's model into a model folder."""
    path = Path(arguments.source)
    is_data = names_token_file(path)
    data_options, ids = given(arguments, *_DATA_OPTIONS), given(arguments, *_ID_OPTIONS)
    may_be_on_hub = is_hub_name(arguments.source) and not (data_options or ids)
    require(
        is_data or path.exists() or may_be_on_hub,
        f"{path} does not exist; give a .nemo archive, the prefix of a .bin and an .idx file, or "
        "a Hugging Face model with no option but --tokenizer",
    )
    flags = ", ".join(map(flag_of, data_options))
    require(is_data or not data_options, f"{path} is not a data set; leave out {flags}")
    tokenizer = load_tokenizer(arguments.tokenizer) if arguments.tokenizer else None
    vocabulary = Vocabulary(tokenizer, arguments.vocab_size, arguments.eos_id, arguments.pad_id)
    if is_data:
        describe(convert_data(path, arguments.out, vocabulary, **data_options), arguments.json)
    else:
        _convert_model(arguments, vocabulary)


def _convert_model(arguments: Namespace, vocabulary: Vocabulary) -> None:
    with importing():  # PyTorch, which converting token files does not need
        from retro.convert.hf_model import convert_hugging_face
        from retro.convert.nemo_model import convert_model
        from retro.model.opening import is_hugging_face, is_ours

    name, out = arguments.source, arguments.out
    if is_hugging_face(name) or is_ours(Path(name)):
        flags = ", ".join(map(flag_of, given(arguments, *_ID_OPTIONS)))
        require(not flags, f"{Path(name)} names its own ids; leave out {flags}")
        config, parameters = convert_hugging_face(name, out, vocabulary.tokenizer)
    else:
        config, parameters = convert_model(Path(name), out, vocabulary)
    chunks = f"chunks of {config.chunk_size} tokens" if config.reads_neighbors else "no retrieval"
    text = (
        f"{out}: {parameters:,} parameters, {config.num_layers} layers of width "
        f"{config.hidden_size}, {chunks}, vocabulary of {config.vocab_size:,}"
    )
    show(arguments.json, {"parameters": parameters, **config.to_dict()}, text)
