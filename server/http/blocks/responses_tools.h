// The tools of the Responses API, as the plain functions that a model knows. A namespace's tools
// get its name as a prefix, a custom tool becomes a function of one string, and hosted tools are
// left out.
#pragma once

#include <map>
#include <string>

#include "server/http/field.h"
#include "server/service/request.h"

namespace nibble::http {

// What the client calls a function.
struct ClientTool {
  std::string name;
  std::string name_space;  // Empty for none.
  bool custom = false;     // It takes free text.
};

using ClientTools = std::map<std::string, ClientTool>;  // By the function's name.

// Sets the conversation's tools and its choice among them. Throws Error(kInvalidArgument).
ClientTools ParseResponsesTools(const Field& body, Conversation& conversation);

// The function that an object with a `name`, and perhaps a `namespace`, stands for.
std::string FunctionNameOf(const Field& object);

// Between a custom tool's input and its function's arguments. Unfinished arguments have no input.
std::string ArgumentsOfCustomInput(const std::string& input);
std::string CustomInputOf(const std::string& arguments);

}  // namespace nibble::http
