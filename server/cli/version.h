// Names this build. cmake/WriteVersion.cmake writes the definition.
#pragma once

namespace nibble {

// Such as "nibble 0.1.0 (cpu, cuda), commit 0123456789". The commit is left out if it is unknown.
const char* VersionLine();

}  // namespace nibble
