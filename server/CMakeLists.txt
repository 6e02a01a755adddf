nibble_layer(server engine_layer)
