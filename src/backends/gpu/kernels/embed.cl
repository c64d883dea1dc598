// Decodes rows of one piece of a table, a run to a lane. Positions add to what tokens left.
kernel WORK_GROUP(group_lanes, 1) void embed(global const uint* table, global const float4* bias,
                                             global float4* output, global const int* batch,
                                             int width, int first_row, int rows, int by_position,
                                             int accumulates, float scale) {
  const int index =
      (by_position ? row_position(batch, get_group_id(1)) : row_token(batch, get_group_id(1))) -
      first_row;
  const int place = get_global_id(0);
  if (index < 0 || index >= rows || place >= width / run_weights) {
    return;
  }
  const Row row = find_row(table, width, index);
  const Run run = fetch_run(row, place);
  output += get_group_id(1) * (width / 4);
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    const int column = place * RUN_QUADS + quad;
    const float4 before = (by_position || accumulates ? output[column] : 0) +
                          (bias && !by_position ? bias[column] : 0);
    output[column] = weights_of(row, &run, quad) * scale + before;
  }
}
