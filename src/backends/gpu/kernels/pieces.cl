// Which rows a work-group of a recurrent op takes: an entry of the batch's segments, or, if `batch`
// is null, the rows that Stage::accept keeps. `pieces` is the offset of the launch's first entry,
// which saves a wait for the batch's header.

#define PIECE_ARGUMENTS IN(int) batch, int pieces, PackedSegment kept

// A tentative segment is listed row by row. Its first entry gets all the rows, and the others none.
INLINE PackedSegment find_piece(PIECE_ARGUMENTS) {
  PackedSegment piece = kept;
  if (GIVEN(batch)) {
    piece = AT(AS_IN(PackedSegment, batch + pieces), get_group_id(1));
  }
  piece.rows = piece.earlier > 0 ? 0 : piece.rows + piece.later;
  return piece;
}

// Such a piece leaves its state as it was.
INLINE bool is_tentative(PackedSegment piece) {
  return piece.later > 0;
}
