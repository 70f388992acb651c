# Teaches an instruct model to answer questions. Give --prompts, with a question and an `answer` in each row.
recipe: train_grpo

model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
chat: true
system_prompt: 'Solve the problem step by step. End with a line of the form "Answer: ...".'
output_dir: runs/grpo-instruct

num_generations: 8
max_completion_length: 256
seq_length: 1024 # A prompt of over 768 tokens is skipped.
epsilon_high: 0.28
mask_truncated_completions: true
log_completions: true
per_device_train_batch_size: 8
gradient_accumulation_steps: 8
max_steps: null # One pass over the prompts.

on_gpu:
  bf16: true
