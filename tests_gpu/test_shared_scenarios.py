"""The CPU suite's scenarios that hold for any number of ranks, under Lightning's stock strategies and NCCL."""

# ruff: noqa: F401
from tests.test_adapter_contract import (
    test_an_edit_reaches_the_next_forward_even_after_an_evaluation,
    test_gradients_are_the_reduced_shards_of_the_plain_ones,
    test_the_boundary_and_the_outcome_of_each_step,
)
from tests.test_demo import plain_perplexities, test_perplexity_after_a_resume_is_the_plain_loops_on_every_engine
from tests.test_ema_evaluation import (
    test_a_fresh_trainer_uses_the_average_of_a_checkpoint,
    test_every_stage_uses_the_average_after_fit,
    test_fit_after_an_evaluation_in_inference_mode,
    test_validating_changes_neither_training_nor_the_average_by_a_bit,
    test_validation_sees_the_average_and_training_the_live_weights,
)
from tests.test_gradient_clip import (
    test_a_fused_optimizer_gets_unscaled_clipped_gradients,
    test_clipping_by_value_equals_the_plain_loop,
    test_each_rule_equals_the_plain_loop,
)
from tests.test_parity import test_accumulation, test_bf16, test_fp16, test_fp32
from tests.test_resume import test_resume_is_exact_to_the_bit
from tests.test_step_counting import (
    test_a_step_that_a_fused_optimizer_skips_does_not_count,
    test_a_step_that_the_scaler_skips_does_not_count,
)
