"""Fine-tunes a chat model with TRL and LoRA. The script knows nothing of Paceline.

pip install trl peft
paceline run --workers-per-node 2 -- python -m paceline.transformers examples/trainer_sft.py FILE

Each line of the file is JSON, with a list of "messages" that have a "role" and a "content".
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("chats")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="tuned")
options = parser.parse_args()

chats = Dataset.from_json(options.chats).train_test_split(0.1, seed=0)
trainer = SFTTrainer(
    options.model,
    SFTConfig(
        options.output,
        per_device_train_batch_size=2,
        num_train_epochs=1,
        learning_rate=1e-3,
        logging_steps=5,
        eval_strategy="epoch",
        eval_on_start=True,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
    ),
    train_dataset=chats["train"],
    eval_dataset=chats["test"],
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
trainer.save_state()
