"""Downloads the scripted models' tokenizer and prints its folder, since the tests themselves have no network."""

from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model
from tests.support.models import SMOLLM2

if __name__ == "__main__":
    print(find_model(SMOLLM2, TEXT_FILES))
