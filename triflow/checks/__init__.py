"""The one place where users' input becomes tensors, or an error that names the cause.

Public functions call these first, so that the code below them can trust its arguments. A function
``as_...`` converts its input, and ``check_...`` refuses it or gives it back in a plain form. Each
takes the name of the user's argument, which its error repeats.
"""

from triflow.checks.arrays import (
    Data,
    as_tensor,
    check_finite,
    check_range,
    name_column,
    refuse_cells,
)
from triflow.checks.conditions import as_given, as_ranges, check_numeric_ends, check_supported
from triflow.checks.copies import check_columns_differ
from triflow.checks.graphs import (
    Parents,
    check_columns,
    check_members,
    check_order,
    check_parents,
)
from triflow.checks.groups import (
    as_group_codes,
    as_groups,
    as_joint_groups,
    is_column_name,
    take_groups,
)
from triflow.checks.names import (
    Name,
    Names,
    by_name,
    check_names,
    column_labels,
    index_of,
    keyed,
    names_of,
    with_indices,
)
from triflow.checks.options import (
    Seed,
    as_generator,
    check_between,
    check_choice,
    check_count,
    check_device,
    check_finished,
    check_keywords,
    check_sample_shape,
    check_smoothness,
    check_widths,
    draw_seed,
)
from triflow.checks.readings import (
    as_cells,
    as_events,
    as_gappy_tensor,
    check_columns_seen,
    check_present,
    check_readings,
)
from triflow.checks.shapes import (
    as_box,
    as_context,
    as_items,
    as_log_densities,
    as_margins,
    as_points,
    as_raw_items,
    check_broadcast,
    check_context_expected,
)
from triflow.checks.stored import as_flat_items, as_stored, as_table, as_weights, row_pieces
