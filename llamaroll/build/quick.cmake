# Included after each project(). Spends less time compiling everything but ggml, where the arithmetic is.
include_guard(GLOBAL)

function(llamaroll_quicken folder)
    get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
    foreach (target IN LISTS targets)
        get_target_property(type ${target} TYPE)
        if (NOT type MATCHES "INTERFACE_LIBRARY|UTILITY")
            target_compile_options(${target} PRIVATE -O1)
        endif()
    endforeach()

    get_directory_property(children DIRECTORY "${folder}" SUBDIRECTORIES)
    list(REMOVE_ITEM children "${CMAKE_SOURCE_DIR}/ggml")
    foreach (child IN LISTS children)
        llamaroll_quicken("${child}")
    endforeach()
endfunction()

# Only the targets with many small files repay this.
function(llamaroll_precompile)
    foreach (target IN ITEMS llama mtmd)
        if (TARGET ${target})
            foreach (header IN ITEMS algorithm array cmath functional map memory set sstream string unordered_map vector)
                target_precompile_headers(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:<${header}$<ANGLE-R>>")
            endforeach()
        endif()
    endforeach()
endfunction()

cmake_language(DEFER CALL llamaroll_quicken "${CMAKE_SOURCE_DIR}")
cmake_language(DEFER CALL llamaroll_precompile)
