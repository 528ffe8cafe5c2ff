"""Where the course teaches each fault: the lesson, and the heading in it."""

_SECTIONS = {
    "01_train_a_llama_tokenizer": {
        "Emoji, accents or newlines vanish after decode": ["tokenizer-loses-text"],
        "Two files that must agree": ["tokenizer-files-disagree"],
    },
    "02_extend_a_vocabulary": {
        "The matrix is often larger than the tokenizer": ["untrained-token"],
        "The model never writes your new tokens": ["new-tokens-frozen"],
        "size mismatch, or an index out of bounds, when the adapter loads": [
            "adapter-reload-fails"
        ],
        "An untied model has two rows to train": ["tied-weights-split"],
        "Continue the BPE": ["unreachable-tokens"],
    },
    "03_fix_nan_from_pad_tokens": {
        "How padding works: two masks and a shift": ["collator-fails", "missing-attention-mask"],
        "IndexError: index out of range in self": ["token-out-of-range"],
        "Padding in the loss": ["padding-in-loss"],
        "The loss is nan": ["non-finite", "no-supervised-labels"],
        "The tuned model never stops writing": ["eos-not-learned"],
        "Left padding moves the positions": ["left-padding-positions"],
    },
    "04_prefix_tune_falcon": {
        "The size of tensor a must match the size of tensor b": ["prefix-with-checkpointing"],
    },
    "05_wire_trainer_with_peft": {
        "A right run": ["target-modules-unmatched"],
        "Invalid key: 16 is out of bounds for size 0": ["no-data", "columns-dropped", "task-type"],
        "There is no eval_loss": ["no-eval-loss"],
        "The loss grows with gradient accumulation": ["loss-scale"],
    },
    "06_move_a_model_to_a_new_tokenizer": {
        "The model writes nonsense": ["tokenizer-mismatch"],
        "Keep tokenizer.model for llama.cpp": ["export-fails"],
    },
    "07_debug_a_training_run": {
        "1. The data": ["too-long"],
        "2. The batch": ["labels-misaligned"],
        "4. The update": ["no-gradient"],
        "Script A: IndexError: index out of range in self": ["run-fails"],
        "The checklist": ["check-failed"],  # It is the way to check a run without our code.
        "The learning rate is not the one that you set": ["schedule-mismatch"],
        "The run stops at its first checkpoint": ["save-fails", "load-fails"],
        "The best checkpoint is the worst one": ["wrong-metric"],
        "Part of the model is random": ["random-weights"],
        "A classifier learns nothing, or crashes on its labels": [
            "classifier-pad-id",
            "label-type",
            "labels-constant",
        ],
        "The model can see the answer": ["sees-the-answer"],
        "The loss of DPO stays at 0.693": ["no-preference"],
    },
    "08_fine_tune_a_chat_model": {
        "The turn never ends": ["labels-overwritten"],
        "Two start tokens": ["double-bos"],
        "More slips in the text": ["chat-malformed", "text-lost"],
        "The turn ends, but generate does not stop": ["stop-token-mismatch"],
    },
    "09_fit_it_in_memory": {
        "Attempting to unscale FP16 gradients": ["fp16-trainable"],
        "In bfloat16, the model hardly learns": ["updates-rounded-away"],
        "After the merge, the tuning is gone": ["quantized-weights"],
    },
}

TAUGHT_IN = {
    code: (lesson, heading)
    for lesson, sections in _SECTIONS.items()
    for heading, codes in sections.items()
    for code in codes
}
