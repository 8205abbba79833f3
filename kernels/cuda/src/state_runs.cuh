// How the recurrent kernels find their rows and slots. recurrent.py makes the tables.
//
// A chain is one sequence's rows, in one or more runs. It reads a slot once, and writes one at the end of each run.
// One thread does all of that for a value of the state, so a run may write the slot that its chain began from.
// Only earlier calls write the tables and a layer's state, so both may be read before the wait for earlier kernels.
#pragma once
#include "common.cuh"

struct Chain {
  int first, end, source;  // rows from `first` up to `end`; a negative source stands for zeros
};

struct RowPlace {
  int depth;         // the rows before it in its chain
  int last, target;  // of its run
};

DEVICE int slot_to_write(const RowPlace* places, int row) {
  const RowPlace place = places[row];
  return place.last == row ? place.target : -1;
}
