"""The CPU suite's scenarios that hold for any number of ranks, under Lightning's stock strategies."""

# ruff: noqa: F401
from tests.callbacks.averaging.test_ema_evaluation import (
    test_a_fresh_trainer_uses_the_average_of_a_checkpoint,
    test_a_prefetch_that_validation_did_not_use_does_not_reach_training,
    test_every_stage_uses_the_average_after_fit,
    test_fit_after_an_evaluation_in_inference_mode,
    test_validating_changes_neither_training_nor_the_average_by_a_bit,
    test_validation_sees_the_average_and_training_the_live_weights,
)
from tests.callbacks.averaging.test_ema_teacher import (
    test_the_teachers_forward_is_the_average_however_the_two_are_sharded,
)
from tests.callbacks.averaging.test_posthoc_ema import test_snapshots_of_undone_steps_are_dropped
from tests.callbacks.freezing.test_layer_freezer import (
    test_overlapping_windows_globs_and_tied_weights_equal_the_plain_loop,
)
from tests.callbacks.recovery.test_non_finite_guard import (
    test_a_fused_optimizer_with_a_scaler,
    test_a_nan_on_one_rank_equals_the_plain_loop_without_that_batch,
    test_overflow_is_routine_while_the_scaler_can_answer,
)
from tests.callbacks.recovery.test_spike_rollback import (
    test_equals_the_plain_loop,
    test_the_step_after_a_rollback_starts_from_the_snapshot,
)
from tests.callbacks.test_embedding_cache import (
    test_a_gathered_value_gives_the_gradient_of_the_global_batch,
    test_a_loss_on_a_value_from_inside_a_unit_equals_the_plain_loop,
)
from tests.callbacks.test_gradient_clip import (
    test_a_fused_optimizer_gets_unscaled_clipped_gradients,
    test_clipping_by_value_equals_the_plain_loop,
    test_each_rule_equals_the_plain_loop,
)
from tests.callbacks.test_input_normalizer import test_fitted_statistics_are_those_of_the_whole_data_and_are_saved
from tests.callbacks.test_unused_parameters import (
    test_no_false_findings_with_tied_weights_accumulation_and_the_freezer,
)
from tests.cli.test_demo import plain_perplexities, test_perplexity_after_a_resume_is_the_plain_loops_on_every_engine
from tests.core.test_step_counting import (
    test_a_step_that_a_fused_optimizer_skips_does_not_count,
    test_a_step_that_the_scaler_skips_does_not_count,
)
from tests.jobs.test_parity import test_accumulation, test_bf16, test_fp16, test_fp32
from tests.jobs.test_resume import test_resume_is_exact_to_the_bit
from tests.strategy.test_adapter_contract import (
    test_an_edit_reaches_the_next_forward_even_after_an_evaluation,
    test_gradients_are_the_reduced_shards_of_the_plain_ones,
    test_the_boundary_and_the_outcome_of_each_step,
)
