// Brings one file's bytes into the cache. A blob appears only once it is whole and has the checksum
// that the hub gave; until then the bytes lie in ETAG.incomplete, from where any process resumes.
#pragma once

#include "engine/checkpoint/hub/hub.h"
#include "engine/checkpoint/hub/hub_cache.h"
#include "engine/checkpoint/hub/hub_client.h"

namespace nibble {

// Does nothing if the blob is there, and waits if another process is fetching it. Throws HubFault,
// or std::system_error if the cache cannot be written.
void DownloadBlob(HubClient& client, const HubCache& cache, const RemoteFile& file,
                  const ProgressCallback& progress);

}  // namespace nibble
