# each file in features/ adds one feature's sources to the targets, through these functions. paths start at the top

if (CMAKE_VERSION VERSION_LESS 3.18)
    message(FATAL_ERROR "the features of this tree need CMake 3.18 or newer")
endif()

# a target that is not built is skipped
function(feature_sources target)
    list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/)

    if (TARGET ${target})
        target_sources(${target} PRIVATE ${ARGN})
        set_source_files_properties(${ARGN} TARGET_DIRECTORY ${target} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
    endif()
endfunction()

# for each variant of the CPU backend
function(feature_cpu_sources)
    cmake_parse_arguments(ARG "" "GNU_OPTION" "" ${ARGN})

    get_property(targets DIRECTORY ggml/src PROPERTY BUILDSYSTEM_TARGETS)

    list(FILTER targets INCLUDE REGEX "^ggml-cpu")
    list(FILTER targets EXCLUDE REGEX "-feats$")

    foreach (target ${targets})
        feature_sources(${target} ${ARG_UNPARSED_ARGUMENTS})
    endforeach()

    if (ARG_GNU_OPTION AND NOT MSVC)
        set_source_files_properties(${ARG_UNPARSED_ARGUMENTS} DIRECTORY ggml/src PROPERTIES COMPILE_OPTIONS ${ARG_GNU_OPTION})
    endif()
endfunction()

# a header that is installed
function(feature_header target path)
    set_property(TARGET ${target} APPEND PROPERTY PUBLIC_HEADER ${PROJECT_SOURCE_DIR}/${path})
endfunction()

file(GLOB features CONFIGURE_DEPENDS cmake/features/*.cmake)

foreach (feature ${features})
    include(${feature})
endforeach()
