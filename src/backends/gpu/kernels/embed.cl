// Decodes rows of one piece of a table, a run to a lane. Positions add to what tokens left.
KERNEL(embed, group_lanes, 1)
(IN(uint) table, IN(float4) bias, OUT(float4) output, IN(int) batch, int width, int first_row,
 int rows, int by_position, int accumulates, float scale) {
  const int own = get_group_id(1);
  const int index =
      (by_position != 0 ? row_position(batch, own) : row_token(batch, own)) - first_row;
  const int place = get_global_id(0);
  if (index < 0 || index >= rows || place >= width / run_weights) {
    return;
  }
  Row row = find_row(table, width, index);
  const Run run = fetch_run(row, place);
  output += size_t(own) * (width / 4);
  UNROLLED for (int quad = 0; quad < RUN_QUADS; ++quad) {
    const int column = place * RUN_QUADS + quad;
    const float4 before = (by_position != 0 || accumulates != 0 ? AT(output, column) : splat4(0)) +
                          (GIVEN(bias) && by_position == 0 ? AT(bias, column) : splat4(0));
    AT(output, column) = weights_of(row, run, quad) * scale + before;
  }
}
