"""The names of the inputs that the layers' output depends on."""

TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
# These say where packed samples begin, which the positions say too.
BOUNDARY_INPUTS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "max_length_q", "max_length_k")
BATCH_INPUTS = (*TOKEN_INPUTS, *BOUNDARY_INPUTS)
