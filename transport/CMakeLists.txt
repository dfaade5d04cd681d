hcclx_library(hcclx_transport
  SOURCES dma/cma_copier.cc dma/dma_link.cc dma/gpu_dma_link.cc dma/mapping.cc gpu_staging.cc
    link_connector.cc net/acceptor.cc net/auth.cc net/congestion.cc net/framed_connection.cc
    net/reactor.cc net/socket.cc tcp/link_socket.cc tcp/socket_cache.cc tcp/tcp_link.cc
    transport.cc
  LIBRARIES hcclx_device Boost::headers ${SODIUM_LIBRARY})
target_include_directories(hcclx_transport SYSTEM PRIVATE ${SODIUM_INCLUDE_DIR})
# <linux/tcp.h> clashes with <netinet/tcp.h>.
set_source_files_properties(net/congestion.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# Only UCX's headers are used: the library is opened at run time.
set(HCCLX_UCX AUTO CACHE STRING "Build the UCX transport: ON, OFF, or AUTO for if its headers are here")
set(UCX_INCLUDE_DIR "" CACHE PATH "The folder with ucp/api/ucp.h, if the compiler does not search it")
unset(HCCLX_HAS_UCX CACHE)  # They may have been installed since.
if(HCCLX_UCX)
  include(CheckStructHasMember)
  set(CMAKE_REQUIRED_INCLUDES ${UCX_INCLUDE_DIR})
  set(CMAKE_REQUIRED_QUIET ON)
  check_struct_has_member(ucp_request_param_t memh ucp/api/ucp.h HCCLX_HAS_UCX)  # New in 1.13.
endif()
if(HCCLX_HAS_UCX)
  target_sources(hcclx_transport PRIVATE ucx/api.cc ucx/channel.cc ucx/context.cc ucx/ucx_link.cc
    ucx/worker.cc)
  target_include_directories(hcclx_transport SYSTEM PRIVATE ${UCX_INCLUDE_DIR})
  target_link_libraries(hcclx_transport PUBLIC ${CMAKE_DL_LIBS})
  message(STATUS "hcclx UCX transport: ON")
elseif(HCCLX_UCX AND NOT HCCLX_UCX STREQUAL "AUTO")
  message(FATAL_ERROR "HCCLX_UCX is on, but the headers of UCX 1.13 or later are missing. Install "
    "libucx-dev, or set UCX_INCLUDE_DIR.")
else()
  target_sources(hcclx_transport PRIVATE ucx/no_ucx.cc)
  message(STATUS "hcclx UCX transport: OFF")
endif()
