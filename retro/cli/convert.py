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
    source = Path(arguments.source)
    is_data = names_token_file(source)
    options, ids = given(arguments, *_DATA_OPTIONS), given(arguments, *_ID_OPTIONS)
    is_name = not source.exists() and is_hub_name(arguments.source) and not (options or ids)
    require(
        is_data or source.exists() or is_name,
        f"{source} does not exist; give a .nemo archive, the prefix of a .bin and an .idx file, or "
        "a Hugging Face model with no option but --tokenizer",
    )
    flags = ", ".join(map(flag_of, options))
    require(is_data or not options, f"{source} is not a data set; leave out {flags}")
    tokenizer = load_tokenizer(arguments.tokenizer) if arguments.tokenizer else None
    vocabulary = Vocabulary(tokenizer, arguments.vocab_size, arguments.eos_id, arguments.pad_id)
    if is_data:
        describe(convert_data(source, arguments.out, vocabulary, **options), arguments.json)
        return

    with importing():  # PyTorch, which data sets do without
        from retro.convert.hf_model import convert_hugging_face
        from retro.convert.nemo_model import convert_model
        from retro.model.sources import is_hugging_face, is_ours

    if is_hugging_face(arguments.source) or is_ours(source):
        flags = ", ".join(map(flag_of, ids))
        require(not flags, f"{source} names its own ids; leave out {flags}")
        config, parameters = convert_hugging_face(arguments.source, arguments.out, tokenizer)
    else:
        config, parameters = convert_model(source, arguments.out, vocabulary)
    chunks = f"chunks of {config.chunk_size} tokens" if config.retrieves else "no retrieval"
    text = (
        f"{arguments.out}: {parameters:,} parameters, {config.num_layers} layers of width "
        f"{config.hidden_size}, {chunks}, vocabulary of {config.vocab_size:,}"
    )
    show(arguments.json, {"parameters": parameters, **config.to_dict()}, text)
