// A batch as a GPU's kernels read it: one buffer of ints, which starts with a PackedHeader. Offsets
// count ints from that start. This file is C++, CUDA and OpenCL C alike.
#ifndef KAMERTON_PACKED_LAYOUT_H
#define KAMERTON_PACKED_LAYOUT_H

#ifdef __cplusplus
namespace kamerton {
#endif

/// These offsets depend only on the numbers of rows and outputs.
struct PackedHeader {
  int length;  ///< Of the whole buffer.
  int tokens;  ///< One for each row, as are the next five.
  int positions;
  int row_pages;  ///< The page that the row's position lies in.
  int row_window_pages;
  int media_rows;     ///< The row of Splice's source that it takes, or -1.
  int last_seen;      ///< The position of the last row of its run of media, or else its own.
  int places;         ///< [3][rows]: see Batch::place_of.
  int span_shifts;    ///< [3][rows]: see Batch::span_shifts.
  int outputs;        ///< PackedOutput.
  int segments;       ///< PackedSegment, in the runs that PackedBatch lists.
  int adapters;       ///< No offset: StageLimits::adapters.
  int row_scales;     ///< Floats, as [row][adapters]. They are there even if all are 0.
  int output_scales;  ///< The same, as [output][adapters], for the ops after KeepOutputs.
};

struct PackedSegment {
  int first_row;
  int rows;
  int position;
  int state;
  int pages;  ///< The offset of its page table.
  /// The same for the windowed group. Entries behind the window are not there to be read.
  int window_pages;
  /// A tentative segment is listed row by row. These count its rows before and after this one.
  int earlier;
  int later;
};

struct PackedOutput {
  int row;
  int candidates;
  int adjustments;  ///< The offset of its PackedAdjustment.
  int adjustment_count;
  int mask;  ///< The offset of its mask, or 0 if there is none.
};

struct PackedAdjustment {
  int token;
  float bias;
  float repeat_penalty;
  float penalty;
};

#ifdef __cplusplus
}  // namespace kamerton
#endif

#endif
