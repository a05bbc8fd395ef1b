#pragma once

// each feature adds its header here. they are told of an event in this order
// clang-format off
