# shellcheck shell=bash
# Sets $each_op, a filter for the conformance suite.

# A small case of each op that has kernels of its own.
op_cases=(
  Embed.positions_F32 Embed.IQ2_XS Embed.NVFP4 Embed.Q1_0 Embed.Q2_0 KeepOutputs.rows
  Select.tiny_vocabulary Linear.gate_erf Attention.mixed_w64_g3_Q4_0_F16 Cross.w32_g3
  Attention.sinks_w64_g8_F16_F16 Attention.borrowed_offset_w128_g4_F16_F16
  Attention.indexed_w80_g1_F16_F16 LatentAttention.stored_h2_r64_Q8_0_Q8_0_Q4_0
  Index.mixed_h1_w24_span2_F16 Index.long_h2_w32_span1_F16 'Unfold.*' Norm.layer_in_place
  Norm.layer_stretches Hadamard.block_4 Hadamard.block_256 Mix.odd Spread.learned_odd
  Spread.matched_odd Route.sigmoid_ties Route.groups_1_of_3 Experts.Q4_0 ShortConv.taps_3
  SiluConv.dilation_3 Scan.odd_h2x5_g1_n12 Scan.by_state_odd_h37x1_g1_n8
  DeltaNet.ragged_k2x16_v6x16 Splice.odd Gather.odd Fold.averaged_odd Pointwise.gelu
  Linear.ragged_width Attention.media_w64_g1_Q8_0_Q4_0 Attention.axes_w64_g3_Q8_0_Q8_0
  'Conformer.*_narrow'
)
# shellcheck disable=SC2034
each_op=$(IFS=: && echo "${op_cases[*]}")
