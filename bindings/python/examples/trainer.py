"""Fine-tunes a small Hugging Face model with `Trainer`, and prints the loss of each step.

torchrun --nproc-per-node 2 trainer.py
"""

import argparse
import json
import tempfile

import torch.distributed as dist
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

WORDS = {"wonderful": 1, "superb": 1, "moving": 1, "clever": 1, "dull": 0, "awful": 0, "tedious": 0, "clumsy": 0}
SUBJECTS = ["film", "plot", "music", "ending"]


def train(model_name: str) -> list[float]:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=2)
    reviews = [
        {**tokenizer(f"The {subject} was {word}."), "label": label}
        for word, label in WORDS.items()
        for subject in SUBJECTS
    ]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            max_steps=8,
            learning_rate=2e-4,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            ddp_find_unused_parameters=False,
        )
        trainer = Trainer(model, arguments, train_dataset=reviews, processing_class=tokenizer)
        trainer.train()
    assert arguments.world_size == dist.get_world_size()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="farside")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()

    # `ddp_backend` takes only the names that transformers knows, but it uses a group that exists already.
    dist.init_process_group(options.backend)
    losses = train(options.model)
    if dist.get_rank() == 0:
        print(f"losses on {dist.get_backend()}: {json.dumps(losses)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
