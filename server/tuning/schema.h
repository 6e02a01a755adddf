// The format of the state folder's database. What one release has written, all later ones read.
#pragma once

#include "server/tuning/database.h"
#include "server/tuning/state_folder.h"

namespace nibble::tuning {

// Makes the folder's database, or brings it up to today's format. One of a later release, or of
// another program, is refused before anything is written.
Database OpenDatabase(const StateFolder& folder);

}  // namespace nibble::tuning
