// What becomes of the jobs that a server finds unfinished when it starts.
#pragma once

#include "server/tuning/workshop.h"

namespace nibble::tuning {

// A job that was running goes back to the queue. One that cannot go on here is told why, and loses
// nothing.
void RecoverJobs(const Workshop& workshop);

}  // namespace nibble::tuning
